//! Tells NCCL, UCX and the MPIs which of this node's devices to use.

use super::environment::Variables;
use ranq_proto::v1::{Fabric, RdmaPort};

pub fn set_variables(all: &mut Variables, fabric: &Fabric, interface: &str) {
    // Even on a fabric they meet over TCP first.
    if !interface.is_empty() {
        all.set("GLOO_SOCKET_IFNAME", interface);
        all.set("NCCL_SOCKET_IFNAME", format!("={interface}"));
        all.set("FI_TCP_IFACE", interface);
        all.set("UCX_NET_DEVICES", interface);
    }
    if let Some(first) = fabric.ports.first() {
        let ports = fabric.ports.iter().map(RdmaPort::name).collect::<Vec<_>>().join(",");
        // Without the `=` these are prefixes, and mlx5_1 would match mlx5_10.
        all.set("NCCL_IB_HCA", format!("={ports}"));
        all.set("UCX_NET_DEVICES", ports);
        all.set("I_MPI_FABRICS", "shm:ofi");
        all.set(
            "I_MPI_OFI_PROVIDER",
            if first.device.starts_with("mlx") { "mlx" } else { "verbs" },
        );
        if let Some(slot) = first.partition_key().filter(|_| first.link_layer == "infiniband") {
            all.set("NCCL_IB_PKEY", slot.index);
            all.set("UCX_IB_PKEY", format!("{:#06x}", first.partition()));
        }
    } else if fabric.force_tcp {
        all.set("NCCL_IB_DISABLE", 1);
        all.set("I_MPI_OFI_PROVIDER", "tcp");
        all.set("FI_PROVIDER", "tcp");
        all.set("OMPI_MCA_pml", "ob1");
        all.set("OMPI_MCA_btl", "^openib,ofi,uct");
    }
}
