"""The operator: it reconciles each ModelDeployment into revisions of an encoder and a decoder."""
