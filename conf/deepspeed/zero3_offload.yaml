# As zero3, with the shards kept in CPU memory.
stage: 3
offload_optimizer: true
offload_parameters: true
