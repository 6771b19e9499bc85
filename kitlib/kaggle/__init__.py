"""Download from Kaggle, publish private datasets, push notebooks and submit, with the `kaggle` client.

Nothing else in kitlib uploads or submits. Credentials come from the client's usual places, or from
Colab's secrets.
"""

from kitlib.kaggle.client import download, publish, publish_kitlib, push, status, submit

__all__ = ["download", "publish", "publish_kitlib", "push", "status", "submit"]
