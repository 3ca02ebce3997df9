//! Tells NCCL, UCX and the MPIs which of this node's devices to use.

use super::environment::Variables;
use ranq_proto::v1::{Fabric, RdmaPort};

/// `of_site` are the variables that /etc/nccl.conf sets, and that ours must not replace.
pub fn set_variables(all: &mut Variables, fabric: &Fabric, interface: &str, of_site: &[String]) {
    let set_for_nccl = |all: &mut Variables, name: &str, value: String| {
        if !of_site.iter().any(|set| set == name) {
            all.set(name, value);
        }
    };
    // Even on a fabric they meet over TCP first.
    if !interface.is_empty() {
        all.set("GLOO_SOCKET_IFNAME", interface);
        set_for_nccl(all, "NCCL_SOCKET_IFNAME", format!("={interface}"));
        all.set("FI_TCP_IFACE", interface);
        all.set("UCX_NET_DEVICES", interface);
    }
    if fabric.ports.first().is_some_and(RdmaPort::is_efa) {
        // AWS's plugin for NCCL and Open MPI find it through libfabric, unless FI_PROVIDER names another.
        all.set("I_MPI_FABRICS", "shm:ofi");
        all.set("I_MPI_OFI_PROVIDER", "efa");
    } else if let Some(first) = fabric.ports.first() {
        let ports = fabric.ports.iter().map(RdmaPort::name).collect::<Vec<_>>().join(",");
        // Without the `=` these are prefixes, and mlx5_1 would match mlx5_10.
        set_for_nccl(all, "NCCL_IB_HCA", format!("={ports}"));
        all.set("UCX_NET_DEVICES", ports);
        all.set("I_MPI_FABRICS", "shm:ofi");
        all.set(
            "I_MPI_OFI_PROVIDER",
            if first.device.starts_with("mlx") { "mlx" } else { "verbs" },
        );
        if let Some(slot) = first.partition_key().filter(|_| first.link_layer == "infiniband") {
            set_for_nccl(all, "NCCL_IB_PKEY", slot.index.to_string());
            all.set("UCX_IB_PKEY", format!("{:#06x}", first.partition()));
        }
    } else if fabric.force_tcp {
        // This one does win over the site's, since a gang that is partly on a fabric hangs.
        all.set("NCCL_IB_DISABLE", 1);
        all.set("I_MPI_OFI_PROVIDER", "tcp");
        all.set("FI_PROVIDER", "tcp");
        all.set("OMPI_MCA_pml", "ob1");
        all.set("OMPI_MCA_btl", "^openib,ofi,uct");
    }
}
