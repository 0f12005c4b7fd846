"""The continual-learning study: the baselines and ablations of Hwang, Oh and Choe."""
