# Plain data parallelism: every rank holds everything. The fastest choice for one device.
stage: 0
