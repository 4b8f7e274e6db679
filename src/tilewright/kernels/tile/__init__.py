"""The parts that kernels are built from: pipelines, stages, layouts, loaders, MMA and stores."""
