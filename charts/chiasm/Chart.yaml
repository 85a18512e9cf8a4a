apiVersion: v2
name: chiasm
description: The operator and the gateway of Chiasm, which serves vision-language and reasoning models.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
