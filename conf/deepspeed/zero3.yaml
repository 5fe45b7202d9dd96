# Everything is sharded, the weights of frozen models too.
stage: 3
