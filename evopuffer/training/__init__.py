"""The generation loop: collection, learning, fitness and the final pick."""
