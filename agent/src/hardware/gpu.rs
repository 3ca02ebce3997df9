//! Reads NVIDIA GPUs. NVML can hang beyond the reach of SIGKILL, so this runs only in the
//! child process that `probe` starts.

use super::probe::{Line, ProbeOptions, Reading};
use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor},
    enums::{device::SampleValue, event::XidError},
    error::{NvmlError, nvml_sym, nvml_try},
    structs::device::FieldId,
};
use ranq_proto::v1::{Gpu, GpuReadings, MigInstance};
use std::{
    collections::BTreeMap,
    io::{self, Write},
    mem::MaybeUninit,
};

/// NVML's ids for rows remapped after corrected and uncorrected errors, pending, and failed; and
/// for the recovery action.
const FIELDS: [u32; 5] = [142, 143, 144, 145, 230];
const THROTTLE_BITS: [(&str, u64); 5] = [
    ("power_cap", 0x4),
    ("hardware_slowdown", 0x8),
    ("software_thermal", 0x20),
    ("hardware_thermal", 0x40),
    ("power_brake", 0x80),
];
/// Xid 45 can come in thousands. The rest wait for the next reading.
const MOST_EVENTS: usize = 10_000;

/// Answers each line on stdin with lines of JSON.
pub fn probe_gpus(options: &ProbeOptions) -> io::Result<()> {
    let mut builder = Nvml::builder();
    if let Some(library) = &options.nvml_library {
        builder.lib_path(library.as_os_str());
    }
    // Nothing is dropped: that panics with a library that lacks the call to free it.
    let nvml = builder.init().map(|nvml| &*Box::leak(Box::new(nvml)));
    let events = nvml.as_ref().map_or(&[][..], |nvml| listen(nvml).leak());
    // The driver may have printed a warning with no line end.
    let say = |line: Line| writeln!(io::stdout(), "\n{}", serde_json::json!(line));
    for request in io::stdin().lines() {
        request?;
        // First, since the worst Xids come with a hang of the calls that follow.
        for (uuid, set) in events {
            drain(set)
                .into_iter()
                .try_for_each(|(xid, times)| say(Line::Xid(uuid.clone(), xid, times)))?;
        }
        let unusable = |error: &NvmlError| Reading {
            driver_error: Some(format!("the GPU driver is unusable: {error}")),
            ..Reading::default()
        };
        let reading = match &nvml {
            Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => Reading::default(),
            Err(error) => unusable(error),
            Ok(nvml) => read(nvml).unwrap_or_else(|error| unusable(&error)),
        };
        say(Line::Reading(reading))?;
    }
    Ok(())
}

/// A set for each GPU, since one that refuses takes its set with it. The UUID is read now: a
/// GPU that has fallen off the bus no longer gives it.
fn listen(nvml: &Nvml) -> Vec<(String, EventSet<'_>)> {
    let register = |index| {
        let device = nvml.device_by_index(index).ok()?;
        Some((
            device.uuid().ok()?,
            device
                .register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set().ok()?)
                .ok()?,
        ))
    };
    (0..nvml.device_count().unwrap_or(0)).filter_map(register).collect()
}

fn drain(set: &EventSet<'_>) -> BTreeMap<u64, u64> {
    let mut counts = BTreeMap::new();
    for event in (0..MOST_EVENTS).map_while(|_| set.wait(1).ok()) {
        if let Some(XidError::Value(xid)) = event.event_data {
            *counts.entry(xid).or_default() += 1;
        }
    }
    counts
}

fn read(nvml: &Nvml) -> Result<Reading, NvmlError> {
    let mut reading =
        Reading { has_driver: true, driver: nvml.sys_driver_version().ok(), ..Reading::default() };
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index).and_then(|device| describe(&device)) {
            Ok(gpu) => reading.gpus.push(gpu),
            // Inside a container or a device cgroup, the others' GPUs are counted but closed.
            Err(NvmlError::NoPermission) => {}
            Err(error) => reading.unreadable.push(format!("GPU {index} cannot be read: {error}")),
        }
    }
    Ok(reading)
}

/// Keeps the first error that speaks of the GPU itself, and not of one value.
#[derive(Default)]
struct Faults(Option<String>);

impl Faults {
    fn value<T>(&mut self, result: Result<T, NvmlError>) -> Option<T> {
        let fault = match result {
            Err(NvmlError::GpuLost) => "has fallen off the bus",
            Err(NvmlError::ResetRequired) => "needs a reset",
            Err(NvmlError::IrqIssue) => "has trouble with its interrupts",
            Err(NvmlError::InsufficientPower) => "gets too little power",
            _ => return result.ok(),
        };
        self.0.get_or_insert_with(|| fault.into());
        None
    }
}

fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let (uuid, mut faults) = (device.uuid()?, Faults::default());
    let memory = faults.value(memory(device));
    let mig_enabled = faults.value(device.mig_mode()).is_some_and(|mode| mode.current == 1);
    let pci = faults.value(device.pci_info());
    let readings = GpuReadings {
        memory_used_bytes: memory.map(|(_, used)| used),
        // With MIG on, the GPU has no NVLink to wait for.
        nvswitch_state: nvswitch_state(device).filter(|_| !mig_enabled).map(String::from),
        ..readings(device, &mut faults)
    };
    Ok(Gpu {
        uuid,
        name: faults.value(device.name()),
        memory_bytes: memory.map(|(total, _)| total),
        minor: faults.value(device.minor_number()),
        pci_address: pci
            .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)),
        numa_node: None,
        mig_enabled,
        mig_instances: if mig_enabled { instances(device) } else { Vec::new() },
        readings: Some(readings),
        fault: faults.0,
    })
}

/// Total and used bytes. Drivers before 510 have only the first version of the call.
fn memory(device: &Device<'_>) -> Result<(u64, u64), NvmlError> {
    let library = device.nvml().lib();
    if library.nvmlDeviceGetMemoryInfo_v2.is_ok() {
        return device.memory_info().map(|memory| (memory.total, memory.used));
    }
    let call = nvml_sym(library.nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the struct holds only numbers, and the handle lives as long as `device`.
    unsafe {
        let mut memory = MaybeUninit::zeroed();
        nvml_try(call(device.handle(), memory.as_mut_ptr()))?;
        let memory = memory.assume_init();
        Ok((memory.total, memory.used))
    }
}

/// Only H100 and later tell it.
fn nvswitch_state(device: &Device<'_>) -> Option<&'static str> {
    let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: as in `memory`.
    let info = unsafe {
        let mut info = MaybeUninit::zeroed();
        nvml_try(call(device.handle(), info.as_mut_ptr())).ok()?;
        info.assume_init()
    };
    // The states are: not supported, not started, in progress, and completed.
    match (info.state, nvml_try(info.status)) {
        (1 | 2, _) => Some("pending"),
        (3, Ok(())) => Some("up"),
        (3, Err(NvmlError::NotSupported)) => None,
        (3, Err(_)) => Some("failed"),
        _ => None,
    }
}

/// The count is of slots, and some are empty.
fn instances(parent: &Device<'_>) -> Vec<MigInstance> {
    let instance = |slot| {
        let device = parent.mig_device_by_index(slot).ok()?;
        Some(MigInstance {
            uuid: device.uuid().ok()?,
            name: device.name().ok(),
            memory_bytes: memory(&device).ok().map(|(total, _)| total),
        })
    };
    (0..parent.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
}

fn readings(device: &Device<'_>, faults: &mut Faults) -> GpuReadings {
    let fields = faults.value(device.field_values_for(&FIELDS.map(FieldId))).unwrap_or_default();
    let field = |at: usize| match fields.get(at)?.as_ref().ok()?.value {
        Ok(SampleValue::U32(value)) => Some(u64::from(value)),
        Ok(SampleValue::U64(value)) => Some(value),
        _ => None,
    };
    let throttling = faults.value(device.current_throttle_reasons());
    let throttling = throttling.iter().flat_map(|reasons| {
        THROTTLE_BITS.map(|(name, bit)| (name.to_owned(), reasons.bits() & bit != 0))
    });
    GpuReadings {
        utilization_ratio: faults
            .value(device.utilization_rates())
            .map(|rates| f64::from(rates.gpu) / 100.0),
        memory_used_bytes: None,
        temperature_celsius: faults.value(device.temperature(TemperatureSensor::Gpu)),
        power_watts: faults
            .value(device.power_usage())
            .map(|milliwatts| f64::from(milliwatts) / 1000.0),
        ecc_corrected: faults
            .value(device.total_ecc_errors(MemoryError::Corrected, EccCounter::Volatile)),
        ecc_uncorrected: faults
            .value(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)),
        rows_remapped_corrected: field(0),
        rows_remapped_uncorrected: field(1),
        row_remap_pending: field(2).map(|value| value != 0),
        row_remap_failed: field(3).map(|value| value != 0),
        throttling: throttling.collect(),
        recovery_action: field(4),
        nvswitch_state: None,
        is_persistent: device.is_in_persistent_mode().ok(),
    }
}
