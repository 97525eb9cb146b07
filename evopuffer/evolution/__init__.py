"""Pure, seeded functions from fitness to the next population."""
