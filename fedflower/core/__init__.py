"""What every layer uses: component specs and registries, plug-ins, atomic files and seeds."""
