"""Forecasting a column of a table with an LSTM."""
