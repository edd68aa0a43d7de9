"""What Lightning, Fabric, Accelerate and Trainer need of a loader. Nothing below this folder knows them."""
