"""What is to be tuned: workloads, their DAGs, their inputs and the hardware."""
