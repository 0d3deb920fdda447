"""What to ask of the agents for one capture."""

import math

from underrun.daemon.registry import Process
from underrun.protocol import LONG_STEP_S, MAX_CAPTURE_S, MAX_CAPTURE_STEPS, MAX_EVENTS, Message
from underrun.records.captures import Trigger
from underrun.records.messages import CaptureOptions

DEFAULT_EVENTS = 20_000
DEFAULT_DURATION_S = 10.0
MIN_PATIENCE_S = 10.0
LEAD_S = 1.0
PREPARING_STEPS = 3
"""An agent may need one step to end, one to measure and one to warm up."""


def order(
    processes: list[Process], trigger: Trigger, options: CaptureOptions, steps: int, now: float
) -> Message:
    """The fields of `agent.request.Request`. `steps` is the default from the settings."""
    chosen = options.steps is not None or options.duration_s is not None
    stepping = trigger != "hang" and any(process.progress.steps for process in processes)
    usual_s = max(process.usual_step_s or 0.0 for process in processes)
    aligned = len(processes) > 1 and all((p.report.world_size or 1) > 1 for p in processes)
    return {
        "type": "capture",
        "steps": (options.steps or (MAX_CAPTURE_STEPS if chosen else steps)) if stepping else 0,
        "events": MAX_EVENTS if chosen else DEFAULT_EVENTS,
        "duration_s": options.duration_s or (MAX_CAPTURE_S if chosen else DEFAULT_DURATION_S),
        "start_step": options.start_step or (start_step(processes, chosen, now) if aligned else 0),
        "patience_s": max(MIN_PATIENCE_S, 5 * usual_s),
        "stacks": options.stacks,
        "shapes": options.shapes,
        "memory": options.memory,
        "flops": options.flops,
    }


def start_step(processes: list[Process], measured: bool, now: float) -> int:
    """About a second ahead of the furthest rank. `measured` steps are sized even when long."""
    ahead = [0]
    for process in processes:
        if usual_s := process.usual_step_s:
            since_s = now - process.reported_at + min(process.progress.step_age_s or 0, usual_s)
            lead = math.ceil((since_s + LEAD_S) / usual_s)
            preparing = PREPARING_STEPS if measured or usual_s < LONG_STEP_S else 0
            ahead.append(process.progress.steps + lead + preparing)
    return max(ahead)
