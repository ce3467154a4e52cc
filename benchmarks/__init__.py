"""The benchmarks. From the repository's root, run one as `python -m benchmarks.programs.NAME`.

`docs/benchmarks.md` has the results, and the command behind each table.
"""
