package consistentring_test

import (
	"net/http"
	"testing"
	"time"
)

func TestAServerThatErredAtFirstIsAskedForItsSlotsAgain(t *testing.T) {
	for _, status := range []int32{http.StatusInternalServerError, http.StatusBadGateway} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			server := w.serveLLMs(2, tellingSlots)[0]
			server.Fault.Store(status)
			w.askMany(1)
			server.Fault.Store(0)
			time.Sleep(5 * time.Second)
			w.askMany(1)
			if slots := w.status().Members[0].Prompts.Slots; slots != 2 {
				t.Errorf("after a %d it is known to have %d slots", status, slots)
			}
		})
	}
}
