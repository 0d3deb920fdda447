apiVersion: v2
name: underrun
description: Notices when a training job stops feeding its GPU, profiles it, and says why
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
