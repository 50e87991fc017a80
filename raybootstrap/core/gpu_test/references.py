"""What sound GPUs reach, by model."""

from __future__ import annotations

import re

from raybootstrap.core.gpu_test.outcomes import Work

# TFLOPS are of bf16 in torch, from zzc0721/torch-performance-test-data. GB/s are from NVIDIA's DCGM, diag-skus.yaml.
REFERENCES: dict[str, dict[Work, float]] = {
    r"A100-SXM4-80GB": {"matmul": 265, "memory": 1564},
    r"A100-SXM4-40GB": {"matmul": 265},
    r"A100.*PCIe": {"matmul": 234},
    r"H100 80GB HBM3": {"matmul": 790, "memory": 2540},
    r"H100 PCIe": {"matmul": 496, "memory": 1639},
    r"\bH200$": {"matmul": 790, "memory": 3110},
    r"\bB200$": {"matmul": 1696, "memory": 5430},
    r"\bL40S$": {"matmul": 269, "memory": 700},
    r"\bA10G$": {"matmul": 69, "memory": 484},
    r"RTX 4090$": {"matmul": 165},
}
# Those are peaks. A sound GPU that works for seconds meets its power limit.
LEAST_SHARE: dict[Work, float] = {"matmul": 0.6, "memory": 0.75}


def of(model: str) -> dict[Work, float]:
    return next((figures for pattern, figures in REFERENCES.items() if re.search(pattern, model, re.IGNORECASE)), {})
