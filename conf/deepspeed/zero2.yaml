# Master weights, optimizer state and gradients are sharded.
stage: 2
