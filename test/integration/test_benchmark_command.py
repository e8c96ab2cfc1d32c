"""The `benchmark` command."""

import re


def test_benchmark_reports_latency_per_sample_count(run_cli):
    result = run_cli(
        "benchmark", "--samples", 2, "--samples", 7, "--seconds", 0, "--size", 320, 200
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\d+) samples +[\d.]+ ms", result.stdout) == ["2", "7"]
    assert "320×200" in result.stdout and " MB" in result.stdout
    assert "samples must be" in run_cli("benchmark", "--samples", 0).stderr
