"""The health check under the name that users' copies of the first release's compose.yaml call it by."""

import runpy

runpy.run_path(__file__.removesuffix("probe.py") + "healthcheck.py", run_name="__main__")
