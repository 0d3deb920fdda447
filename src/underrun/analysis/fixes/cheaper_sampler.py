"""Spend less of the training thread on choosing samples."""

ADVICE = {
    "input.sampler": "Compute what the sampler needs (lengths, groups, weights) once, in its "
    "`__init__`, and draw each epoch's order with array operations. More workers will not help.",
}
