version: v2
modules:
  - path: proto
lint:
  ignore_only:
    # Explain takes the very request that Generate does, and both services have the same Upload.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/chiasm/v1/decoder.proto, proto/chiasm/v1/encoder.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/chiasm/v1/decoder.proto]
  use: [STANDARD]
  except: [SERVICE_SUFFIX]
breaking:
  use: [FILE]
