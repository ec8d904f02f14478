"""GAN training: all that is behind `torchtfutil train`."""
