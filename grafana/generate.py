"""Writes the dashboards: `python grafana/generate.py [DIRECTORY]`."""

import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard
from parts import (
    GPU_HOURS,
    RATIO,
    Column,
    bars,
    by_cause,
    choice,
    fill,
    graph,
    hours,
    listing,
    number,
    owners,
    page,
    rate,
    scheme,
    utilization,
)

IDLE = "underrun_job_gpu_idle_seconds_total"
HELD = "underrun_job_gpu_allocated_seconds_total"
NODE = '{instance="$instance"}'
JOB = '{job_id="$job_id"}'
CAUSES = "A capture's verdict explains idle time from then until the job is well again."


def idle_share(selector: str, by: str) -> str:
    return f"({hours(IDLE + selector, by)}) / ({hours(HELD + selector, by)})"


# fmt: off
def fleet() -> Dashboard:
    idle = hours(IDLE, "job_id")
    owner = f'label_join({owners()}, "owner", "", "user", "job_namespace")'
    by_owner = f"sum by (owner) ({idle} * on (job_id) group_left (owner) {owner})"
    main_cause = f"topk by (job_id) (1, {by_cause('increase', '$__range', by='job_id')}) / 3600"
    empty = "underrun_job_gpu_info and on (instance, uuid) underrun_gpu_processes == 0"
    board = page("underrun-fleet", "Fleet", "Which jobs waste GPU time, and why?", "24h")
    return fill(board, {
        "Waste in the time range": [
            number("Idle", "GPU time that jobs held and ran no kernel in.", GPU_HOURS,
                   hours(IDLE, "")),
            number("Held", "GPU time that jobs held.", GPU_HOURS, hours(HELD, "")),
            number("Idle share", "Idle time over held time.", RATIO, idle_share("", "")),
            number("GPUs now", "GPUs that answer.", "short", "sum(underrun_gpu_up)"),
            number("Jobs now", "Jobs that hold a GPU.", "short",
                   "count(group by (job_id) (underrun_job_gpu_info))"),
            number("Captures", "Captures that were finished.", "short",
                   "round(sum(increase(underrun_captures_total[$__range])))"),
            listing("Jobs", f"Ended jobs too. {CAUSES}", "job_id user account job_namespace cause",
                    Column("Idle", idle, GPU_HOURS),
                    Column("Idle share", idle_share("", "job_id"), RATIO),
                    Column("Of this cause", main_cause, GPU_HOURS),
                    Column("", f"{owners()} and on (job_id) {idle}"),
                    span=24, height=10),
            bars("Idle by cause", CAUSES, "cause", f"{by_cause('increase', '$__range')} / 3600"),
            bars("Idle by owner", "The ten users or namespaces with the most idle time.", "owner",
                 f"topk(10, {by_owner})"),
            listing("Held with no process", "GPUs that jobs hold now, with nothing on them.",
                    "job_id", Column("GPUs", f"count by (job_id) ({empty})"), span=8),
        ],
        "Over time": [
            graph("Utilization", "Mean of all GPUs, held or not.", RATIO,
                  {"all GPUs": utilization("", "")}),
            graph("GPUs", "How many there are, how many jobs hold, and the idle part of those.",
                  "short", {"all": "sum(underrun_gpu_up)", "held": f"sum({rate(HELD)})",
                            "held and idle": f"sum({rate(IDLE)})"}),
            graph("Idle GPUs by cause", CAUSES, "short",
                  {"{{cause}}": by_cause("rate", "$__rate_interval")}, stacked=True),
        ],
        "Nodes": [
            listing("Nodes", "Nodes that have GPUs, as they are now.", "instance",
                    Column("Idle GPUs", f"sum by (instance) ({rate(IDLE)})"),
                    Column("Utilization", utilization("", "instance"), RATIO),
                    Column("GPUs", "sum by (instance) (underrun_gpu_up)")),
            listing("Alerts", "The shipped alerts that fire now. docs/runbook.md explains each.",
                    "alertname severity job_id instance gpu",
                    Column("", 'ALERTS{alertname=~"Underrun.*", alertstate="firing"}')),
        ],
    })


def node() -> Dashboard:
    def gauge(name: str) -> str:
        return f"underrun_{name}{NODE}"

    def speed(name: str) -> str:
        return rate(f"underrun_{name}_total{NODE}")

    gpu = "GPU {{gpu}}"
    reports = ("This node's reports", "${scheme}://${instance:raw}/captures/")
    slowed = 'underrun_gpu_clock_event{instance="$instance", reason!="idle"}'
    modes = 'underrun_cpu_seconds_total{instance="$instance", mode!="idle"}'
    board = page("underrun-node", "Node", "Does this node hold its GPUs back?", "3h",
                 choice("instance", "underrun_build_info"), scheme())
    return fill(board, {
        "GPUs": [
            graph("Utilization", "Share of time in which a kernel ran. Absent under MIG.", RATIO,
                  {gpu: utilization(NODE, "gpu")}),
            graph("SM and tensor activity", "How much of the GPU works. Hopper and newer.", RATIO,
                  {f"{gpu} SM": gauge("gpu_sm_activity_ratio"),
                   f"{gpu} tensor": gauge("gpu_tensor_activity_ratio")}),
            listing("Jobs", "Who holds each GPU now.", "gpu job_id",
                    Column("", gauge("job_gpu_info")), span=8),
            graph("Memory", "Allocated, as a share of what is installed.", RATIO,
                  {gpu: f"{gauge('gpu_memory_used_bytes')} / {gauge('gpu_memory_total_bytes')}"}),
            graph("Power", "Power drawn. High utilization at low power is often a wait in NCCL.",
                  "watt", {gpu: gauge("gpu_power_watts")}),
            graph("Temperature", "Of the die.", "celsius", {gpu: gauge("gpu_temperature_celsius")}),
            graph("SM clock", "A GPU that is slower than its peers holds up every rank.", "hertz",
                  {gpu: gauge("gpu_sm_clock_hertz")}),
            graph("Clock events", "How many GPUs each reason holds down.", "short",
                  {"{{reason}}": f"sum by (reason) ({slowed})"}),
            graph("PCIe and NVLink", "Traffic into each GPU.", "Bps",
                  {f"{gpu} PCIe": speed("gpu_pcie_received_bytes"),
                   f"{gpu} NVLink": speed("gpu_nvlink_received_bytes")}),
        ],
        "Host": [
            graph("CPU", "Cores in use, by mode.", "short",
                  {"{{mode}}": rate(modes)}, stacked=True),
            graph("Pressure", "Share of time in which some task waited.", RATIO,
                  {"{{resource}}": speed("pressure_seconds")}),
            graph("Host memory", "What can be had without swapping.", "bytes",
                  {"available": gauge("memory_available_bytes"),
                   "total": gauge("memory_total_bytes")}),
            graph("Disks", "Local disks.", "Bps",
                  {"{{device}} read": speed("disk_read_bytes"),
                   "{{device}} written": speed("disk_written_bytes")}).span(12),
            graph("Network", "Without RDMA.", "Bps",
                  {"{{device}} received": speed("network_received_bytes"),
                   "{{device}} sent": speed("network_transmitted_bytes")}).span(12),
        ],
        "Health": [
            listing("Errors", "Uncorrected ECC errors are counted since the driver was loaded.",
                    "gpu name driver_version",
                    Column("XIDs", f"sum by (gpu) ({gauge('gpu_xid_errors_total')})"),
                    Column("ECC", "sum by (gpu) (underrun_gpu_ecc_errors_total"
                                  '{instance="$instance", type="uncorrected"})'),
                    Column("", f"group by (gpu, name, driver_version) ({gauge('gpu_info')})"),
                    span=8),
            graph("Sources", "1 while a source answers. `underrun status` says why not.", "short",
                  {"{{source}}": gauge("source_up")}),
            listing("Verdicts", "Captures in the time range. A count links to the reports.",
                    "cause",
                    Column("Captures", f"round(increase({gauge('verdicts_total')}[$__range])) > 0",
                           link=reports), span=8),
        ],
    })


def job() -> Dashboard:
    def speed(name: str) -> str:
        return rate(f"underrun_process_{name}{JOB}")

    def of_its_gpus(query: str) -> str:
        return f"({query}) and on (instance, gpu) underrun_job_gpu_info{JOB}"

    rank, gpu = "rank {{rank}} at {{instance}}", "GPU {{gpu}} at {{instance}}"
    steps = "step_duration_seconds"
    phases = speed("phase_seconds_total")
    data = rate('underrun_process_phase_seconds_total{job_id="$job_id", phase="data"}')
    ranks = f"count by (instance) (last_over_time(underrun_process_steps_total{JOB}[$__range]))"
    reports = ("This job's reports", "${scheme}://${__data.fields.instance:raw}/captures/"
                                     "?job_id=${job_id:percentencode}")
    board = page("underrun-job", "Job", "Why does this job leave its GPUs idle?", "3h",
                 choice("job_id", "underrun_job_info"), scheme())
    return fill(board, {
        "Job": [
            listing("Owner", "Whose the job is.", "kind user account job_namespace workload",
                    Column("", owners(JOB)), height=4),
            number("Idle", "GPU time that it held and ran no kernel in.", GPU_HOURS,
                   hours(IDLE + JOB, ""), span=6),
            number("Idle share", "Idle time over held time.", RATIO, idle_share(JOB, ""), span=6),
            graph("Utilization", "Of a shared GPU, the whole device's. NCCL's waits read as work.",
                  RATIO, {gpu: of_its_gpus(utilization("", "instance, gpu"))}),
            graph("Idle GPUs by cause", CAUSES, "short",
                  {"{{cause}}": by_cause("rate", "$__rate_interval", JOB)}, stacked=True),
            listing("Captures", "The lowest rank's node has the reports that span nodes.",
                    "instance", Column("Reports", ranks, "suffix: rank(s), open", reports), span=8),
        ],
        "Steps": [
            graph("Step time", "Over all ranks, without evaluation.", "s",
                  {"mean": f"sum({speed(steps + '_sum')}) / sum({speed(steps + '_count')})",
                   "99th percentile":
                       f"histogram_quantile(0.99, sum by (le) ({speed(steps + '_bucket')}))"}),
            graph("Phases", "Share of time outside the model, as a mean of the ranks.", RATIO,
                  {"{{phase}}": f"avg by (phase) ({phases})"}, stacked=True),
            graph("Pace", "Steps a second of the slowest rank, pauses included.", "suffix:/s",
                  {"steps": f"min({speed('steps_total')})"}),
        ],
        "Ranks": [
            graph("Waiting for data", "A rank that stands out here holds up the others.", RATIO,
                  {rank: data}),
            graph("Time since progress", "It climbs without end in a hang.", "s",
                  {rank: f"underrun_process_stalled_seconds{JOB}"}),
            graph("CPU", "Of the cores that it may use, with its DataLoader workers.", RATIO,
                  {rank: f"{speed('cpu_seconds_total')} / underrun_process_cpu_limit_cores{JOB}"}),
            graph("Host memory", "Resident, with its DataLoader workers.", "bytes",
                  {rank: f"underrun_process_resident_bytes{JOB}"}).span(12),
            graph("GPU memory", "Allocated on its GPUs, by all processes.", "bytes",
                  {gpu: of_its_gpus("underrun_gpu_memory_used_bytes")}).span(12),
        ],
    })
# fmt: on


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "dashboards"
    for build in (fleet, node, job):
        text = JSONEncoder(sort_keys=True, indent=2).encode(build())
        (directory / f"{build.__name__}.json").write_text(text + "\n")
