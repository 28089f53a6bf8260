name: latent
_target_: latent.Latent
