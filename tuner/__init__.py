"""The tuner. Its public interface is the `tuner` command and `tuner.api`."""
