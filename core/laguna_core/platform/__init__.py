"""Every call that only one kind of device has."""
