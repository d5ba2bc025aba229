"""A rig on Kubernetes. It has a namespace of its own, at the restricted level, and only the manual's Role there."""

import json
import os
import re
import subprocess

import yaml

from rig import REPOSITORY, Rig, eventually

#: The kubeconfig of a cluster that the tests may use as its administrator. The user's own is never looked at.
KUBECONFIG = os.environ.get("TFRIG_TEST_KUBECONFIG")
LOAD_IMAGE = os.environ.get("TFRIG_TEST_LOAD_IMAGE", "")


def documented_role():
    manual = (REPOSITORY / "docs" / "reference" / "kubernetes.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(apiVersion: rbac.*?)```", manual, re.S)[1])


class KubeRig(Rig):
    def __init__(self, folder):
        super().__init__(folder, "pods", uses_docker=False)
        self.namespace = f"{self.project}-{os.urandom(2).hex()}"
        self.kubectl("create", "namespace", self.namespace)
        self.enforce("restricted")
        self.create(documented_role())
        self.kubectl("create", "serviceaccount", "user")
        self.kubectl("create", "rolebinding", "user", "--role=tfrig", f"--serviceaccount={self.namespace}:user")
        eventually(lambda: self.get("serviceaccounts", "default"), "the namespace's service account")
        config = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "user").strip()}
        config["contexts"][0]["context"]["namespace"] = self.namespace
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        self.environment = {
            "TFRIG_RUNTIME": "kubernetes",
            "KUBECONFIG": str(self.kubeconfig),
            "TFRIG_LOAD_IMAGE": LOAD_IMAGE,
            "TFRIG_REGISTRY": "",
            "TFRIG_TRUST_NETWORK": "1",  # a test cluster need not enforce network policies
        }

    def kubectl_command(self, *arguments):
        return ["kubectl", f"--kubeconfig={KUBECONFIG}", f"--namespace={self.namespace}", *map(str, arguments)]

    def kubectl(self, *arguments, text=""):
        done = subprocess.run(self.kubectl_command(*arguments), input=text, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, manifest):
        self.kubectl("create", "--filename=-", text=json.dumps(manifest))

    def enforce(self, level):
        self.kubectl("label", "--overwrite", "namespace", self.namespace, f"pod-security.kubernetes.io/enforce={level}")

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--ignore-not-found", "--output=json") or '{"items": []}')
        return {each["metadata"]["name"]: each for each in found.get("items", [found])}

    def node_names(self, role):
        return list(self.get("pods", f"--selector=app.kubernetes.io/component={role}"))

    def leftovers(self):
        return list(self.get("pods,statefulsets,services,secrets,networkpolicies,controllerrevisions"))

    def close(self):
        try:
            self.cluster().down()
        finally:
            self.kubectl("delete", "pods", "--all", "--grace-period=1")
            self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        super().close()
