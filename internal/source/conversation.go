package source

import (
	"crypto/sha256"
	"encoding/hex"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// promptBytes is how much of a prompt counts. More would tell more chats apart, and move short ones as they grow.
const promptBytes = 256

// passage reads a part of the body again. Noting where the model and the text are costs no memory, whichever comes first.
type passage func(emit func([]byte))

// conversation gives the key that docs/placement.md specifies.
func conversation(s *jsonscan.Scanner, _ body.Window) string {
	var model, text passage
	for name := range s.Fields() {
		switch name := string(name); {
		case name == "model" && model == nil && s.Next() == jsonscan.String:
			model = passString(s)
		case text != nil:
		case name == "contents":
			// Gemini has the model in its URL, so there is none to wait for.
			model = func(func([]byte)) {}
			text = findUserMessage(s, "user", true)
		case name == "messages", name == "input":
			text = findUserMessage(s, "", model != nil)
		case name == "prompt":
			text = findPrompt(s, model != nil)
		}
		if model != nil && text != nil {
			break
		}
	}
	if text == nil {
		return ""
	}
	hash := sha256.New()
	write := func(piece []byte) { hash.Write(piece) }
	if model != nil {
		model(write)
	}
	write([]byte{0})
	text(write)
	if s.Err() != nil {
		return ""
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

func passString(s *jsonscan.Scanner) passage {
	start := s.Mark()
	s.Skip()
	return func(emit func([]byte)) {
		s.Seek(start)
		s.Text(emit)
	}
}

// findPrompt takes a string, or the first one in lists of them. With last, it reads no further than that.
func findPrompt(s *jsonscan.Scanner, last bool) (text passage) {
	var whole passage
	s.Walk(func([]byte) bool {
		if kind := s.Next(); kind == jsonscan.String && whole == nil {
			whole = passString(s)
		} else if kind != jsonscan.Array {
			s.Skip()
		}
		return whole == nil || !last
	})
	if whole == nil {
		return nil
	}
	return func(emit func([]byte)) {
		left := promptBytes
		whole(func(piece []byte) {
			piece = piece[:min(len(piece), left)]
			left -= len(piece)
			emit(piece)
		})
	}
}

// findUserMessage takes a list of messages, a single one, or the bare text of one. With last, it reads no further than that.
func findUserMessage(s *jsonscan.Scanner, defaultRole string, last bool) (text passage) {
	try := func() {
		start := s.Mark()
		if s.Next() == jsonscan.Object && readMessage(s, defaultRole, nil) == "user" {
			text = func(emit func([]byte)) {
				s.Seek(start)
				readMessage(s, defaultRole, emit)
			}
		}
	}
	switch s.Next() {
	case jsonscan.String:
		return passString(s)
	case jsonscan.Object:
		try()
		return text
	}
	for range s.Elements() {
		if text == nil {
			try()
		}
		if text != nil && last {
			break
		}
	}
	return text
}

// readMessage emits a message's text, and returns its role.
func readMessage(s *jsonscan.Scanner, role string, emit func([]byte)) string {
	roleGiven := false
	for name := range s.Fields() {
		switch name := string(name); {
		case name == "role" && s.Next() == jsonscan.String:
			role, roleGiven = s.Word(), true
		case name != "content" && name != "parts", roleGiven && role != "user":
		case s.Next() == jsonscan.Array:
			for range s.Elements() {
				readPart(s, emit)
			}
		default:
			readPart(s, emit)
		}
	}
	return role
}

// readPart emits a string, or the "text" of an object.
func readPart(s *jsonscan.Scanner, emit func([]byte)) {
	if s.Next() == jsonscan.String {
		s.Text(emit)
		return
	}
	for name := range s.Fields() {
		if string(name) == "text" && s.Next() == jsonscan.String {
			s.Text(emit)
		}
	}
}
