"""Jobs that wait for a time, a serial key or other jobs, and the promoter that moves them on."""
