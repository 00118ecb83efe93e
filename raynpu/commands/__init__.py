"""The work behind the commands other than training and evaluation: export, generate, predict and so on."""
