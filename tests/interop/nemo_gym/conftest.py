"""Telemetry, exporters and Ray stay off, from before NeMo Gym's first import."""

import os

for name in [name for name in os.environ if name.startswith(("NEMO_", "OTEL_", "WANDB_", "MLFLOW_"))]:
    del os.environ[name]
os.environ |= {
    "NEMO_GYM_OTEL_ENABLED": "0",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_OFFLINE": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
