"""The SDKs look for updates and export telemetry unless they are told otherwise before their first import."""

import os

from support import unused_url

for name in [name for name in os.environ if name.startswith(("OPENREWARD_", "ORS_", "OTEL_"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(("OPENREWARD_URL", "OPENREWARD_API_URL", "OPENREWARD_SESSION_URL"), unused_url())
os.environ |= {"OPENREWARD_DISABLE_UPDATE_CHECK": "1", "OTEL_SDK_DISABLED": "true"}
