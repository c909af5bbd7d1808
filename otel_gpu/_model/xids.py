"""The Xids that are no fault of the card, as they appear in `error.type`."""

#: A program causes these itself, such as with a bad address.
PROGRAM_XIDS = ("xid_13", "xid_31", "xid_43", "xid_45", "xid_68")
