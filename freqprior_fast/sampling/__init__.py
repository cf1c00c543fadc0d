"""The search: schedule tables, the step, and the owner of buffers and graphs."""
