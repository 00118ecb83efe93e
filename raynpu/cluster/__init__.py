"""Gets devices, starts ranks on them and watches them. Only the `ray` folder imports Ray."""
