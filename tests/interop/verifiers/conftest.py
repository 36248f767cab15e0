import os

os.environ["PRIME_RUNS_MODE"] = "disabled"  # nothing is uploaded, even by a run that forgets --no-push
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
