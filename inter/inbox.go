package inter

// SetInbox has the lane receive what it reduces into memory of the transport's
// choosing, which a device can write to. A step that needs more uses Go's.
func (l *Lane) SetInbox(memory []byte) { l.inbox = memory[:0:len(memory)] }
