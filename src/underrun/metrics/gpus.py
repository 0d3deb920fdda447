"""The metrics of GPUs and their MIG instances."""

from underrun.metrics.model import Group, Metric, info
from underrun.records.samples import GpuSample, MigInstance

# fmt: off
GPU: Group[GpuSample] = Group(
    ("gpu", "uuid"),
    lambda s: (((g.index, g.uuid), g) for g in s.gpus),
    (
        Metric("underrun_gpu_up", lambda g: g.error is None,
               "Whether the GPU answers. `underrun status` says why not."),
        Metric("underrun_gpu_utilization_ratio", lambda g: g.utilization_ratio,
               "Share of the last sampling interval in which a kernel ran. Absent under MIG."),
        Metric("underrun_gpu_busy_seconds_total", lambda g: g.busy_seconds,
               "Time in which a kernel ran."),
        Metric("underrun_gpu_observed_seconds_total", lambda g: g.observed_seconds,
               "Time for which utilization is known."),
        Metric("underrun_gpu_sm_activity_ratio", lambda g: g.sm_activity_ratio,
               "Share of the multiprocessors that were busy. Hopper and newer."),
        Metric("underrun_gpu_sm_occupancy_ratio", lambda g: g.sm_occupancy_ratio,
               "Share of the possible warps that were active. Hopper and newer."),
        Metric("underrun_gpu_tensor_activity_ratio", lambda g: g.tensor_activity_ratio,
               "Share of time in which tensor cores worked. Hopper and newer."),
        Metric("underrun_gpu_dram_activity_ratio", lambda g: g.dram_activity_ratio,
               "Share of the memory bandwidth that was used. Hopper and newer."),
        Metric("underrun_gpu_memory_utilization_ratio", lambda g: g.memory_utilization_ratio,
               "Share of time in which memory was read or written. Not how full it is."),
        Metric("underrun_gpu_encoder_utilization_ratio", lambda g: g.encoder_utilization_ratio,
               "Utilization of the video encoder."),
        Metric("underrun_gpu_decoder_utilization_ratio", lambda g: g.decoder_utilization_ratio,
               "Utilization of the video decoder."),
        Metric("underrun_gpu_memory_used_bytes", lambda g: g.memory_used_bytes,
               "Memory allocated, by all processes."),
        Metric("underrun_gpu_memory_reserved_bytes", lambda g: g.memory_reserved_bytes,
               "Memory kept by the driver and firmware."),
        Metric("underrun_gpu_memory_total_bytes", lambda g: g.memory_total_bytes,
               "Memory installed."),
        Metric("underrun_gpu_processes",
               lambda g: None if g.processes is None else len(g.processes),
               "Processes on the GPU, registered or not."),
        Metric("underrun_gpu_power_watts", lambda g: g.power_watts,
               "Power drawn."),
        Metric("underrun_gpu_power_limit_watts", lambda g: g.power_limit_watts,
               "The power limit in force."),
        Metric("underrun_gpu_energy_joules_total", lambda g: g.energy_joules,
               "Energy used since the driver was loaded."),
        Metric("underrun_gpu_temperature_celsius", lambda g: g.temperature_celsius,
               "Temperature of the die."),
        Metric("underrun_gpu_memory_temperature_celsius", lambda g: g.memory_temperature_celsius,
               "Temperature of the memory."),
        Metric("underrun_gpu_fan_speed_ratio", lambda g: g.fan_speed_ratio,
               "Intended fan speed, as a share of its rated maximum."),
        Metric("underrun_gpu_sm_clock_hertz", lambda g: g.sm_clock_hertz,
               "Clock of the multiprocessors."),
        Metric("underrun_gpu_memory_clock_hertz", lambda g: g.memory_clock_hertz,
               "Clock of the memory."),
        Metric("underrun_gpu_clock_event", lambda g: g.clock_events,
               "Whether a reason holds the clocks down. Power, thermal and hardware reasons slow"
               " a job; `idle` is harmless.", by="reason"),
        Metric("underrun_gpu_ecc_errors_total", lambda g: g.ecc_errors,
               "Memory errors since the driver was loaded, corrected or uncorrected.", by="type"),
        Metric("underrun_gpu_remapped_rows_total", lambda g: g.remapped_rows,
               "Memory rows replaced after corrected or uncorrected errors.", by="type"),
        Metric("underrun_gpu_row_remap_pending", lambda g: g.row_remap_pending,
               "Whether a remapping waits for a reset of the GPU."),
        Metric("underrun_gpu_row_remap_failed", lambda g: g.row_remap_failed,
               "Whether a remapping has ever failed."),
        Metric("underrun_gpu_xid_errors_total", lambda g: g.xids,
               "XID errors seen. A code appears with its first error.", by="xid"),
        Metric("underrun_gpu_xid_last_seen_timestamp_seconds", lambda g: g.xid_seen_at,
               "When an XID error was last seen.", by="xid"),
        Metric("underrun_gpu_pcie_transmitted_bytes_total", lambda g: g.pcie_transmitted_bytes,
               "PCIe traffic from the GPU. Before Hopper, too low above 4 GiB a sample."),
        Metric("underrun_gpu_pcie_received_bytes_total", lambda g: g.pcie_received_bytes,
               "PCIe traffic to the GPU. Before Hopper, too low above 4 GiB a sample."),
        Metric("underrun_gpu_pcie_replays_total", lambda g: g.pcie_replays,
               "PCIe packets that had to be sent again."),
        Metric("underrun_gpu_nvlink_transmitted_bytes_total", lambda g: g.nvlink_transmitted_bytes,
               "Payload sent over all NVLinks."),
        Metric("underrun_gpu_nvlink_received_bytes_total", lambda g: g.nvlink_received_bytes,
               "Payload received over all NVLinks."),
        Metric("underrun_gpu_mig_enabled", lambda g: g.mig_enabled,
               "Whether MIG is on."),
    ),
)

GPU_INFO: Group[None] = Group(
    ("gpu", "uuid", "name", "pci_bus_id", "minor_number", "driver_version"),
    lambda s: (
        ((g.index, g.uuid, g.name, g.pci_bus_id, g.minor_number, s.driver_version), None)
        for g in s.gpus if g.error is None
    ),
    (info("underrun_gpu_info", "What the GPU is. Its device is `/dev/nvidia<minor_number>`."),),
)

# Compute instances of one GPU instance report the same figures, which must count only once.
MIG: Group[MigInstance] = Group(
    ("gpu", "uuid", "gpu_instance"),
    lambda s: (
        ((g.index, g.uuid, m.gpu_instance), m)
        for g in s.gpus for m in g.mig_instances if m.gpu_instance is not None
    ),
    (
        Metric("underrun_mig_memory_used_bytes", lambda m: m.memory_used_bytes,
               "Memory allocated in the GPU instance."),
        Metric("underrun_mig_memory_total_bytes", lambda m: m.memory_total_bytes,
               "Memory of the GPU instance."),
        Metric("underrun_mig_sm_activity_ratio", lambda m: m.sm_activity_ratio,
               "Share of the instance's multiprocessors that were busy. Hopper and newer."),
        Metric("underrun_mig_tensor_activity_ratio", lambda m: m.tensor_activity_ratio,
               "Share of time in which the instance's tensor cores worked. Hopper and newer."),
        Metric("underrun_mig_dram_activity_ratio", lambda m: m.dram_activity_ratio,
               "Share of the instance's memory bandwidth that was used. Hopper and newer."),
    ),
)

MIG_INFO: Group[None] = Group(
    ("gpu", "uuid", "gpu_instance", "mig_uuid", "name"),
    lambda s: (
        ((g.index, g.uuid, m.gpu_instance, m.uuid, m.name), None)
        for g in s.gpus for m in g.mig_instances
    ),
    (info("underrun_mig_info", "A MIG device. Several may share one GPU instance."),),
)
# fmt: on
