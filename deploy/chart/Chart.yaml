apiVersion: v2
name: mountlet
description: A self-healing CSI driver for FUSE programs
version: 0.1.0
appVersion: 0.1.0
# The suffix admits versions such as 1.30.2-gke.1.
kubeVersion: ">=1.30.0-0"
keywords: [csi, fuse, storage]
annotations:
  artifacthub.io/license: Apache-2.0
