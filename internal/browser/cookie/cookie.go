// Package cookie reads and writes the cookie of the browser source.
package cookie

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"strings"
	"sync"
	"time"
)

// A cookie's value is a stored format, which docs/formats.md describes. After cookieVersion come five
// fields in unpadded base64url. Each is a multiple of three bytes, so that it has characters of its own.
const (
	cookieVersion = "1."

	idEnd     = len(cookieVersion) + 16
	memberEnd = idEnd + 12
	timeEnd   = memberEnd + 8
	issuerEnd = timeEnd + 4
	cookieEnd = issuerEnd + 20
)

var (
	encode = base64.RawURLEncoding.EncodeToString
	// issuer tells this process's cookies from those of other Caddys.
	issuer, processStart = randomText(3), time.Now()
)

func randomText(size int) string {
	raw := make([]byte, size)
	_, _ = rand.Read(raw)
	return encode(raw)
}

// Browser reads and writes the cookie of the browser source.
type Browser struct {
	Options
	idle    time.Duration
	signers sync.Pool
}

type signer struct {
	mac    hash.Hash
	buffer []byte
}

// NewBrowser takes the secret that signs the cookie, and the ring's idle time.
func NewBrowser(o Options, secret string, idle time.Duration) *Browser {
	newSigner := func() any { return &signer{mac: hmac.New(sha256.New, []byte(secret))} }
	return &Browser{Options: o, idle: idle, signers: sync.Pool{New: newSigner}}
}

// sign keeps the kinds of text that it signs apart by a purpose.
func (b *Browser) sign(purpose, text string) (sum [sha256.Size]byte) {
	s := b.signers.Get().(*signer)
	defer b.signers.Put(s)
	s.buffer = append(append(s.buffer[:0], purpose...), text...)
	s.mac.Reset()
	s.mac.Write(s.buffer)
	s.buffer = s.mac.Sum(s.buffer[:0])
	return [sha256.Size]byte(s.buffer)
}

// BackendField is how a cookie names a backend.
func (b *Browser) BackendField(name string) string {
	sum := b.sign("member\x00", name)
	return encode(sum[:9])
}

func (b *Browser) appendSignature(to []byte, fields string) []byte {
	sum := b.sign("cookie\x00", fields)
	return base64.RawURLEncoding.AppendEncode(to, sum[:15])
}

// CaddysValue is the cookie that Caddy's own cookie policy gives the users of an upstream.
func (b *Browser) CaddysValue(dial string) string {
	sum := b.sign("", dial)
	return hex.EncodeToString(sum[:])
}

// Cookie is what a browser has sent.
type Cookie struct {
	Name string
	// ID is the key, and is empty for a cookie of Caddy's own policy.
	ID string
	// Backend and Date are set only if the signature is right. A cookie of Caddy's own policy has no date.
	Backend string
	Date    time.Time
	// Own is set if it has a name that this ring uses, and Foreign if another process has made it.
	Own, Foreign bool
}

// mostAhead is how far the clocks of a fleet may differ.
const mostAhead = 30 * time.Minute

// Parse reads one value. found is set for any that has the format, whoever has signed it.
func (b *Browser) Parse(value string, now time.Time) (c Cookie, found bool) {
	if len(value) != cookieEnd || !strings.HasPrefix(value, cookieVersion) {
		return c, false
	}
	// Without a secret anybody can sign, and the id is written back.
	var id [12]byte
	n, err := base64.RawURLEncoding.Decode(id[:], []byte(value[len(cookieVersion):idEnd]))
	if err != nil || n != len(id) {
		return c, false
	}
	c.ID = value[len(cookieVersion):idEnd]
	var milliseconds [8]byte
	_, err = base64.RawURLEncoding.Decode(milliseconds[2:], []byte(value[memberEnd:timeEnd]))
	date := time.UnixMilli(int64(binary.BigEndian.Uint64(milliseconds[:])))
	signature := b.appendSignature(make([]byte, 0, cookieEnd-issuerEnd), value[:issuerEnd])
	if err == nil && date.Sub(now) <= mostAhead && hmac.Equal(signature, []byte(value[issuerEnd:])) {
		c.Backend, c.Date, c.Foreign = value[idEnd:memberEnd], date, value[timeEnd:issuerEnd] != issuer
	}
	return c, true
}

// NewID returns the id of a browser that has none.
func NewID() string { return randomText(12) }

func (b *Browser) value(id, member string, now time.Time) string {
	fields := cookieVersion + id + b.BackendField(member) + encode(binary.BigEndian.AppendUint64(nil, uint64(now.UnixMilli()))[2:]) + issuer
	return string(b.appendSignature([]byte(fields), fields))
}

// ShowsFleet reports whether another Caddy has made the cookie while this one was running.
func (c Cookie) ShowsFleet() bool { return c.Foreign && c.Date.After(processStart) }

// Process tells this Caddy from others.
func Process() string { return issuer }
