# Master weights and optimizer state are sharded.
stage: 1
