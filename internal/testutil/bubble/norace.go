//go:build !race

package bubble

func serializeTimers() (undo func()) { return func() {} }
