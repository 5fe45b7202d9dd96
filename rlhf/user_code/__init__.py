"""Import, bind and run users' code, with every timeout, thread, event loop, worker and seed."""
