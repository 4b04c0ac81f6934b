package key

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/go-faster/jx"
)

// errEnough ends the reading of a body that has shown its key, or that it has none.
var errEnough = errors.New("enough is read")

func bodyReader(maxBody int, find func(*jx.Decoder) string) reader {
	return func(r *http.Request) string {
		if r.Body == nil || r.Body == http.NoBody || !mayBeJSON(r.Header) {
			return ""
		}
		return find(jx.Decode(unended{peek(r, maxBody)}, 4096))
	}
}

// Compressed reports whether a request's or an answer's body cannot be searched as it is.
func Compressed(header http.Header) bool {
	encoding := header.Get("Content-Encoding")
	return encoding != "" && !strings.EqualFold(encoding, "identity")
}

// mayBeJSON spares uploads and gRPC streams the wait for their first bytes. JSON
// often comes under another type: curl calls it a form, and fetch calls it text.
func mayBeJSON(header http.Header) bool {
	if Compressed(header) {
		return false
	}
	kind, _, _ := strings.Cut(strings.ToLower(header.Get("Content-Type")), ";")
	switch kind = strings.TrimSpace(kind); kind {
	case "", "application/json", "text/json", "text/plain", "application/x-www-form-urlencoded":
		return true
	}
	return strings.HasSuffix(kind, "+json") && !strings.HasPrefix(kind, "application/grpc") && !strings.HasPrefix(kind, "application/connect")
}

// unended makes the end of a body an error, so that a number which is cut short is no key.
type unended struct{ io.Reader }

func (u unended) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// valueAt finds the string or number at a path, where a number also stands for an index.
func valueAt(path []string) func(*jx.Decoder) string {
	return func(d *jx.Decoder) (value string) {
		for _, step := range path {
			if !enter(d, step) {
				return ""
			}
		}
		var err error
		switch d.Next() {
		case jx.String:
			value, err = d.Str()
		case jx.Number:
			var number jx.Num
			number, err = d.Num()
			value = string(number)
		}
		if err != nil {
			return ""
		}
		return value
	}
}

// enter leaves the decoder before the value of the first field with a name, or of an array's element.
func enter(d *jx.Decoder, step string) bool {
	if d.Next() == jx.Array {
		index, err := strconv.ParseUint(step, 10, 32)
		elements, arrayErr := d.ArrIter()
		for ; err == nil && arrayErr == nil && elements.Next(); index-- {
			if index == 0 {
				return true
			}
			err = d.Skip()
		}
		return false
	}
	fields, err := d.ObjIter()
	for err == nil && fields.Next() {
		if string(fields.Key()) == step {
			return true
		}
		err = d.Skip()
	}
	return false
}

// promptBytes is how much of a prompt counts. More would tell more chats apart, and move short ones as they grow.
const promptBytes = 256

// chat is what is known so far of an LLM request. docs/placement.md specifies its key.
type chat struct {
	model, text       []byte
	hasModel, hasText bool
}

func conversation(d *jx.Decoder) string {
	var c chat
	err := d.ObjBytes(func(d *jx.Decoder, field []byte) (err error) {
		switch name, kind := string(field), d.Next(); {
		case name == "model" && kind == jx.String && !c.hasModel:
			c.model, err = d.StrAppend(nil)
			c.hasModel = true
		case c.hasText:
			err = d.Skip()
		case name == "contents":
			// Gemini has the model in its URL, so there is none to wait for.
			c.model, c.hasModel = nil, true
			err = c.readMessages(d, "user")
		case name == "messages", name == "input":
			err = c.readMessages(d, "")
		case name == "prompt":
			err = c.readPrompt(d)
		default:
			err = d.Skip()
		}
		return cmp.Or(err, c.enough())
	})
	if !c.hasText || err != nil && !errors.Is(err, errEnough) {
		return ""
	}
	hash := sha256.New()
	hash.Write(append(c.model, 0))
	hash.Write(c.text)
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

func (c *chat) enough() error {
	if c.hasModel && c.hasText {
		return errEnough
	}
	return nil
}

func (c *chat) readPrompt(d *jx.Decoder) (err error) {
	switch kind := d.Next(); {
	case kind == jx.Array:
		return d.Arr(func(d *jx.Decoder) error { return cmp.Or(c.readPrompt(d), c.enough()) })
	case kind != jx.String || c.hasText:
		return d.Skip()
	}
	c.text, err = d.StrAppend(nil)
	c.text, c.hasText = c.text[:min(len(c.text), promptBytes)], true
	return err
}

// readMessages takes a list of messages, a single one, or the bare text of one.
func (c *chat) readMessages(d *jx.Decoder, defaultRole string) (err error) {
	switch d.Next() {
	case jx.String:
		c.text, err = d.StrAppend(nil)
		c.hasText = true
		return err
	case jx.Array:
		return d.Arr(func(d *jx.Decoder) error { return cmp.Or(c.readMessage(d, defaultRole), c.enough()) })
	}
	return c.readMessage(d, defaultRole)
}

func (c *chat) readMessage(d *jx.Decoder, role string) error {
	if c.hasText || d.Next() != jx.Object {
		return d.Skip()
	}
	roleGiven := false
	c.text = c.text[:0]
	err := d.ObjBytes(func(d *jx.Decoder, field []byte) (err error) {
		switch name := string(field); {
		case name == "role" && d.Next() == jx.String:
			role, err = d.Str()
			roleGiven = true
			return err
		case (name == "content" || name == "parts") && (!roleGiven || role == "user"):
			return c.readText(d, true)
		}
		return d.Skip()
	})
	c.hasText = role == "user"
	return err
}

// readText appends a string, the "text" of a part, or those of a list of them.
func (c *chat) readText(d *jx.Decoder, list bool) (err error) {
	switch kind := d.Next(); {
	case kind == jx.String:
		c.text, err = d.StrAppend(c.text)
		return err
	case kind == jx.Array && list:
		return d.Arr(func(d *jx.Decoder) error { return c.readText(d, false) })
	case kind == jx.Object:
		return d.ObjBytes(func(d *jx.Decoder, field []byte) error {
			if string(field) == "text" && d.Next() == jx.String {
				return c.readText(d, false)
			}
			return d.Skip()
		})
	}
	return d.Skip()
}
