"""The new jobs, written from public reports with no sight of underrun's rules.

Each is the function of its name in `jobs/in_FRAMEWORK.py`. It has the mechanism of its report, in
code of our own and often in another framework. Its cause, phase and lines are model-labelled, and
were set before any verdict was seen. Where the fault is an option and none of the user's code runs
meanwhile, both the option's line and the call of the framework are marked.
"""

from scenarios import UNTIMED, Run, Scenario

LIGHTNING = "Lightning-AI/pytorch-lightning"
EVALUATION, INFERENCE = {"phase": "evaluation"}, {"phase": "inference"}
SLOW_START = {"phase": None, "slow_start": True}
TWO_CORES = {"cores": 2}
"""For a job whose workers or threads compute beside its steps."""

# The name, the right cause, the report on GitHub, and whatever else is not usual.
REPORTS = {
    "trainer": (
        ("padded_masks", "input", "huggingface/transformers#32101"),
        ("late_tokenizing", "input", "AnswerDotAI/ModernBERT#236", TWO_CORES),
        ("remote_samples", "input", "pytorch/pytorch#158218", TWO_CORES),
        ("collecting_callback", "gc", "huggingface/peft#2894"),
        ("error_rate", "host", "NVIDIA-NeMo/Speech#692", EVALUATION),
        ("save_steps", "checkpoint", "deepchem/deepchem#458"),
        ("skipped_batches", "input", "huggingface/transformers#22753", SLOW_START),
        ("gradient_histograms", "host", "wandb/wandb#2268"),
        ("dynamic_padding", "compile", "allenai/open-instruct#1445"),
        ("writer_thread", "host", "pytorch/pytorch#101962", TWO_CORES),
        ("reloaded_shard", "input", "numpy/numpy#26498", INFERENCE),
        ("inherited_lock", "hang", "ultralytics/ultralytics#26085"),
    ),
    "lightning": (
        ("worker_restarts", "input", f"{LIGHTNING}#10389", TWO_CORES),
        ("remote_logger", "host", f"{LIGHTNING}#3393"),
        ("first_rank_logs", "straggler", f"{LIGHTNING}#18967", {"ranks": 2, "rank": 0}),
        ("memory_query", "host", f"{LIGHTNING}#189"),
        ("detect_anomaly", "debug", f"{LIGHTNING}#12344"),
        ("short_epochs", "checkpoint", f"{LIGHTNING}#20075"),
        ("validation_loader", "input", "open-mmlab/mmdetection#691", EVALUATION),
        ("metric_each_step", "host", "jitsi/jiwer#68"),
        ("suppression", "host", "ultralytics/yolov3#679", EVALUATION),
        ("postprocessing", "host", "google/automl#145", INFERENCE),
        ("gan_previews", "host", "Mawiszus/TOAD-GAN#3"),
        ("balanced_sampler", "input", "sung-yeon-kim/Proxy-Anchor-CVPR2020#26", TWO_CORES),
        ("resampling", "input", "MIC-DKFZ/batchgenerators#5", TWO_CORES),
        ("growing_history", "host", "mit-han-lab/gan-compression#47"),
        ("kept_outputs", "memory_growth", f"{LIGHTNING}#1510"),
        ("first_rank_syncs", "hang", "dvl-tum/center-group#2", {"ranks": 3, "rank": 0}),
    ),
    "accelerate": (
        ("list_of_arrays", "input", "pytorch/pytorch#13918"),
        ("whole_file", "input", "torchgeo/torchgeo#1754", TWO_CORES),
        ("save_state", "checkpoint", "ibab/tensorflow-wavenet#101"),
        ("collecting_dataset", "gc", "NVIDIA/Megatron-Energon#40"),
        ("counter_in_module", "compile", "meta-pytorch/torchtune#1663"),
        ("sampler_weights", "host input", "ivadomed/ms-challenge-2021#43", SLOW_START),
        ("extra_loss", "memory_growth", "pdearena/pdearena#4"),
        ("backward_hook", "straggler", "traceopt-ai/traceml#252", {"ranks": 2, "rank": 1}),
        ("gather_on_main", "hang", "huggingface/accelerate#2785", {"ranks": 2, "rank": 0}),
    ),
    "generate": (
        ("logit_bias", "host", "abetlen/llama-cpp-python#851", INFERENCE),
        ("stop_text", "host", "noamgat/lm-format-enforcer#47", INFERENCE),
        ("collecting_extensions", "gc", "Mikubill/sd-webui-controlnet#1462", INFERENCE),
    ),
    "torch": (
        ("closure_logs", "host", f"{LIGHTNING}#2003"),
        ("anomaly_at_import", "debug", "yenchenlin/nerf-pytorch#42"),
    ),
}


def _scenario(framework, name, causes, ranks=1, cores=1, phase="training", **labels):
    # `profile` waits for half a minute before it suspects a hang, and for longer with a leak.
    daemon = causes in UNTIMED
    found_s, fixed_s = (20, 12) if daemon else (3 if labels.get("slow_start") else 8, 8)
    run = Run(f"{framework}-{name}", f"in_{framework}.py", (), ranks, max(cores, min(ranks, 2)))
    run = run._replace(daemon=daemon)
    found = run._replace(arguments=(name, f"--seconds={found_s}"), hangs=causes == "hang")
    fixed = run._replace(
        name=f"{run.name}-fixed", arguments=(name, f"--seconds={fixed_s}", "--fixed")
    )
    phase = None if daemon else phase
    return Scenario("new", found, fixed, tuple(causes.split()), name, phase, **labels)


SCENARIOS = tuple(
    _scenario(framework, name, causes, **dict(*unusual))
    for framework, rows in REPORTS.items()
    for name, causes, _report, *unusual in rows
)
