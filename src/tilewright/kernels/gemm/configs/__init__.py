"""These modules list the compositions that Tilewright offers on each kind of device, and estimate their costs."""
