"""Numbered requests through our programs while their replicas come to harm."""
