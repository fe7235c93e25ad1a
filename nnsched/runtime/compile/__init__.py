"""From a model to prepared steps, and the measurements that placement goes by."""
