"""From the typed graph to an `ov.Model`, in the shapes that GenAI and the plugins recognise."""
