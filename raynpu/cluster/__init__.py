"""Gets devices, starts ranks on them and watches them. Only the `ray_*` modules import Ray."""
