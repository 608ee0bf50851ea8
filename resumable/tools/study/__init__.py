"""Studies: many runs that differ by design, and what their differences mean.

A study runs one command in several *variants*, each with several seeds. One variant with one seed is a *cell*. The
first variant is the *baseline*, which the others are compared with.

To follow `resumable ablate`, read `design`, `folder` and `launch`. The last hands the cells to `local` or to
`slurm_array`, and each cell ends up in `cell_runner`.

To follow `resumable report`, read `results`, `analysis`, and then `formats` or `html_report`.
"""
